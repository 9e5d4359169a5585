from opmill.cli import main

main()
