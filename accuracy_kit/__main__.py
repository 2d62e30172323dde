from accuracy_kit.cli.main import main

main()
