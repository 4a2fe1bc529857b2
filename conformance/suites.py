def suite():
    pass
