"""The fault studies: does the audit find and name faults that are known to be there?"""
