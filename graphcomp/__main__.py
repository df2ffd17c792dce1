from graphcomp._cli import main

main()
