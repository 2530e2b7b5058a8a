"""The format `chat`: conversations, tokenized as they will be served.

`forms` reads a record as a `Conversation`. `template` writes one as text, in the form that a template needs.
`turns` finds what the model generates in that text, and refuses a record of which something was lost.
`encoder` makes the tokens. Only `builder` imports torch.
"""
