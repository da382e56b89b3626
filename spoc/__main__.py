from spoc.cli import main

main()
