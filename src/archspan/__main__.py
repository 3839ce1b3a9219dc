from archspan.cli import main

main()
