from holo_lab.ui.cli.main import main

raise SystemExit(main())
