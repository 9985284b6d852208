def leftovers(triton):
    """Every count in the core, and in Triton's state beside it, that should be zero once no call is running."""
    cluster = triton.cluster
    counts = {
        "calls": cluster.usage.calls,
        "awaited": cluster.usage.awaited,
        "abandoned": len(cluster.cancellation.abandoned),
        "waiters": len(cluster.waiters.calls),
        "counted waiters": len(cluster.waiters.counted),
        "queued": len(cluster.waiters.queued),
        "steps": sum(pin.last is not None for pin in list(triton.pins.open.values())),
    }
    for route, connection in list(cluster.membership.connections.items()):
        counts[f"attempts on {route}"] = len(connection.attempts)
        counts[f"awaited of {route.address}"] = connection.endpoint.awaited
        counts[f"running on {route}"] = connection.backend.running
        counts[f"admitted to {route}"] = len(connection.breaker.admitted)
        for model, candidate in list(connection.candidates.items()):
            where = f"{model.label} on {route}"
            counts[f"attempts of {where}"] = len(candidate.attempts)
            counts[f"limited of {where}"] = candidate.hosted.in_flight
            counts[f"admitted of {where}"] = len(candidate.breaker.admitted)
    for model in list(cluster.models.values()):
        counts[f"calls of {model.label}"] = model.usage.calls
        counts[f"loans of {model.label}"] = model.retries.on_loan
    return {name: count for name, count in counts.items() if count}
