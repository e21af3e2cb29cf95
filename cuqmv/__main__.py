from cuqmv._cli import main

raise SystemExit(main())
