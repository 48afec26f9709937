from lmkiln.cli.app import main

main()
