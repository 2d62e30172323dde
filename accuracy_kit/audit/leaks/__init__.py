class Leaks:
    names = ()

    def __init__(self, *_):
        pass

    def outcomes(self):
        return []
