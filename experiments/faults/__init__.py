"""The planted-fault study: does the audit find damage that is known to be there?"""
