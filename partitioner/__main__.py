from partitioner.cli.main import main

main()
