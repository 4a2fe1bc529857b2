from isolayer.cli import main

raise SystemExit(main())
