from perf.decoding.groups import main

main()
