"""Objects of dynamic resource allocation, in the form that NVIDIA's driver gives them."""

API_VERSION = "resource.k8s.io/v1"
DRIVER = "gpu.nvidia.com"
WHOLE_GPUS = f"device.driver == '{DRIVER}' && device.attributes['{DRIVER}'].type == 'gpu'"


def device_class(name=DRIVER, expression=WHOLE_GPUS, resource="nvidia.com/gpu"):
    spec = {"selectors": [{"cel": {"expression": expression}}]}
    spec |= {"extendedResourceName": resource} if resource else {}
    return {"apiVersion": API_VERSION, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def gpu(name, product="NVIDIA H100 80GB HBM3", kind="gpu"):
    return {"name": name, "attributes": {"type": {"string": kind}, "productName": {"string": product}}}


def resource_slice(node, devices=None, name=None, generation=1):
    spec = {
        "driver": DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": generation, "resourceSliceCount": 1},
        "devices": [gpu(f"gpu-{number}") for number in range(8)] if devices is None else devices,
    }
    metadata = {"name": name or f"{node}-gpus"}
    return {"apiVersion": API_VERSION, "kind": "ResourceSlice", "metadata": metadata, "spec": spec}


def allocated_claim(node, *devices, annotations=None, **fields):
    results = [{"driver": DRIVER, "pool": node, "device": device, **fields} for device in devices]
    metadata = {"name": "claim", "namespace": "other", "annotations": annotations or {}}
    status = {"allocation": {"devices": {"results": results}}}
    return {"apiVersion": API_VERSION, "kind": "ResourceClaim", "metadata": metadata, "status": status}
