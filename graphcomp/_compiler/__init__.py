"""From a traced graph to a program: pieces of compiled code, with split ops between them."""
