/* What cppcheck must know of the server's headers, which it does not have. */
#define GP_VERSION "any"
#define INT64_FORMAT "%ld"
#define PG_MODULE_MAGIC extern int no_such_variable
#define UINT64_FORMAT "%lu"

#define foreach(cell, list) for (cell = list_head(list); cell; cell = lnext(cell))
#define forboth(a, x, b, y) for (a = list_head(x), b = list_head(y); a; a = lnext(a), b = lnext(b))
#define dlist_foreach(i, list) for (start(&i, list); i.cur; next(&i))
#define dlist_foreach_modify(i, list) dlist_foreach(i, list)
