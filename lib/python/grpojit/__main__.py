from _grpojit import main

main()
