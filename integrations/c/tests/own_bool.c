/* A program with a bool of its own, as PostgreSQL had before version 11. It need only compile. */
#ifndef OWN_BOOL
#define OWN_BOOL char
#endif

typedef OWN_BOOL bool;
#define true ((bool)1)
#define false ((bool)0)

#include <plancast.h>

plancast_status wait_with_own_bool(plancast_query query, OWN_BOOL *done) {
    return plancast_query_wait(query, 0, done);
}
