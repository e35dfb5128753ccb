from mmfsod.cli import main

raise SystemExit(main())
