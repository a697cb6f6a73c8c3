from stoker_operator.kube.main import main

if __name__ == "__main__":
    main()
