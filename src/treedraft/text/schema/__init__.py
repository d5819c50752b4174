"""From a JSON schema to Lark.

llguidance can do this too, but its grammars lack valid spellings, such as "\\/", "\\u00e9" under a pattern and 1e-5
under a minimum. A model that has begun one is then forced into another value.
"""
