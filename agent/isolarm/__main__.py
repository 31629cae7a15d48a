from isolarm.cli import main

main()
