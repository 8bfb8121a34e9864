#!/bin/bash
set -eux
printf '#!/bin/sh\necho 42\n' >answer
chmod +x answer
install -D answer out/copy
ln -s copy out/link
touch /app/private
