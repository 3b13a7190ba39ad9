from evictd.cli.main import main

main()
