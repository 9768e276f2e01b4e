from multidiff.cli.main import main

raise SystemExit(main())
