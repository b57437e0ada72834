# Removes the directory $REAP_DIR, the process groups listed in it, and the container $REAP_CONTAINER.
# The first line of input says when: "now", or the id of a process to outlive.
# Input that ends without a line means that the starting process died.
trap '' HUP INT TERM
read -r when

alive() {
    kill -0 "$1" && ! grep -qs '^State:.*Z' "/proc/$1/status"
}

remove() {
    if [ -n "$REAP_CONTAINER" ]; then
        docker rm --force --volumes "$REAP_CONTAINER"
    fi
    if [ -n "$REAP_DIR" ]; then
        for file in "$REAP_DIR"/*.group; do
            read -r group <"$file" && rm "$file" && kill -s KILL -- "-$group"
        done
        # A dying broker can still add a file.
        rm -rf "$REAP_DIR" || { sleep 1 && rm -rf "$REAP_DIR"; }
    fi
}

case $when in
now) ;;
'')
    # The engine may still be creating the container, so go round twice.
    remove
    sleep 5
    ;;
*) while alive "$when"; do sleep 1; done ;;
esac
remove
