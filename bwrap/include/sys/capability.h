/* Stands in for libcap. bubblewrap needs two system calls from it, and a name
 * lookup for --cap-add and --cap-drop, which isoexec never passes. */
#pragma once

#include <linux/capability.h>
#include <sys/syscall.h>
#include <unistd.h>

typedef int cap_value_t;

#define capget(header, data) syscall(SYS_capget, header, data)
#define capset(header, data) syscall(SYS_capset, header, data)
#define cap_from_name(name, value) (*(value) = 0, -1)
