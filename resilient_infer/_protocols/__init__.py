"""How to probe each family of servers, and what its failures mean.

triton, kserve, mlserver, torchserve, modelmesh   tables from a server's words to an outcome
proxies, grpc_status, http_status                 the same for what lies between us and the server
v2, kserve_v1, torchserve_api                     the protocols, which `native` lists
paths, messages                                   where a model is over HTTP, and what is sent over gRPC
triton_grpc, triton_http, triton_merge            what the drop-ins add to V2
"""
