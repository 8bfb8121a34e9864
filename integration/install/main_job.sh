# The main job, by the `isoexec` on PATH: over HTTP and then from the command line, a session writes to a
# repository that stays as it was. Needs nothing but BusyBox, and a machine that may be thrown away.
set -eux

repository=/srv/repository
mkdir -p $repository
echo original >$repository/notes.txt

isoexec serve --log-level warn &
busybox timeout 60 sh -c 'until [ -s /run/isoexec/address ]; do sleep 0.05; done'
api() {
    route=$1
    shift
    busybox wget -qO- --header "X-EXECD-ACCESS-TOKEN: $(cat /run/isoexec/token)" "$@" \
        "http://$(cat /run/isoexec/address)/v1/isolated/$route"
}

id=$(api session --post-data "{\"workspace\": {\"path\": \"$repository\"}}" |
    sed 's/.*"session_id":"\([^"]*\)".*/\1/')
api "session/$id/run" --post-data '{"code": "echo edited >notes.txt; touch new.txt"}' | grep '"exit_code":0'
test "$(api "session/$id/files/download?path=notes.txt")" = edited
api "session/$id/changes" | grep new.txt

isoexec run -w $repository --diff /srv/changes.tar.gz -- 'echo again >>notes.txt'
test "$(tar -xzOf /srv/changes.tar.gz notes.txt | xargs)" = 'original again'

test "$(ls -A $repository)" = notes.txt
test "$(cat $repository/notes.txt)" = original
echo 'main job done'
