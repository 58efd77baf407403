# Holds the job's token under the key `token`. The pods wait until you have put one in:
#
#   printf '{"stringData": {"token": "%s"}}' "$(openssl rand -hex 32)" |
#       kubectl patch secret phoenix-token --patch-file /dev/stdin
apiVersion: v1
kind: Secret
metadata:
  name: phoenix-token
type: Opaque
