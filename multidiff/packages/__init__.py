"""Package formats (directories, wheels and zip files) behind one interface, which `interface.py` defines."""
