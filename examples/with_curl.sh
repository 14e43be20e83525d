#!/bin/sh
# Asks for one image's result, and then sends it as a frame of a stream. Needs DUALPLANE_URL and DUALPLANE_TOKEN.
#
#   examples/with_curl.sh retail/door people photo.jpg
set -eu
[ $# = 3 ] || { echo "usage: $0 TENANT/NAME MODEL IMAGE" >&2; exit 2; }
stream=$1 model=$2 image=$3

post() {
    # The token goes through a pipe, since other users can see a command line.
    printf 'Authorization: Bearer %s' "$DUALPLANE_TOKEN" |
        curl --silent --show-error --fail-with-body --header @- --write-out '\n' --data-binary "@$image" \
            ${DUALPLANE_TLS_CA:+--cacert "$DUALPLANE_TLS_CA"} "$DUALPLANE_URL/v1/$1"
}

# The reply is the result.
post "infer?model=$model&tenant=${stream%%/*}"

# The reply names the frame. Its result goes to the stream's subscribers.
post "streams/$stream/frames?model=$model"
