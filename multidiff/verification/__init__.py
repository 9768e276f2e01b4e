"""`verify`: checks archives, libraries, wheels and directories. The entry point is `verifier.py`."""
