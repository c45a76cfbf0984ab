"""The data path: a request is read, sized, admitted, relayed and settled."""
