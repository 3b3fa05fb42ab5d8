repo:
  namespace: ferrule
