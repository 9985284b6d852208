"""The tensors of the V2 protocol, to and from bytes, for the drop-ins and the native client alike.

tensors, strings, decoder   datatypes and contents, which are the same on each wire
v2_grpc, wire_format        where the tensors are in a gRPC message
v2_http, inflate            where they are in an HTTP body, and its compression
"""
