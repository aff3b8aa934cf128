"""Create NDIF's results bucket, and fail unless the store accepts a write to it.

NDIF would create it on first use, but two of its processes can try at once. The loser's job is
then dropped without a status, and a client polls for it forever.
"""

import os

import boto3

if __name__ == "__main__":
    bucket = os.environ["NDIF_OBJECT_STORE_BUCKET"]
    store = boto3.client(
        "s3", endpoint_url=os.environ["NDIF_OBJECT_STORE_URL"], region_name="us-east-1"
    )
    if all(found["Name"] != bucket for found in store.list_buckets().get("Buckets", [])):
        store.create_bucket(Bucket=bucket)
    store.put_object(Bucket=bucket, Key="ready", Body=b"ready")
