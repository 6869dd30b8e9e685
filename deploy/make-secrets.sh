#!/bin/sh
# Writes random secrets to .env in the current folder, for Compose. It never replaces one.
set -euC
umask 077
for name in POSTGRES_PASSWORD S3_ACCESS_KEY S3_SECRET_KEY ADMIN_TOKEN; do
    secret=$(openssl rand -hex 24)
    echo "$name=$secret"
done >.env
