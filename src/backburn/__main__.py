from backburn.cli.main import main

main()
