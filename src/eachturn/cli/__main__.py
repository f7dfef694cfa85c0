from eachturn.cli.main import main

main()
