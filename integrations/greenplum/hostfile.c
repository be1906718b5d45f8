/*
 * hostfile.c
 *		The file through which one host's segments find each other.
 *
 * Segments share no memory and no catalog, so they share a small file beside
 * the store. Its text is the writer's token. Its byte-range locks, which the
 * kernel drops when a process dies, say who is there:
 *
 *	byte 0							the worker that is the host's writer
 *	from port * MEMBER_RANGE		a segment's worker, with one byte for each
 *									connection that the segment allows
 */
#include "gp_plancast.h"

#include <ctype.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "miscadmin.h"
#include "postmaster/postmaster.h"

#define MEMBER_RANGE ((off_t) 1 << 24)
#define PORT_COUNT 65536
#define TOKEN_RANDOM_BYTES 32
#define MAX_TOKEN_SIZE 1024

/* The worker's descriptor. Closing any other for this file would drop its locks. */
static int	host_file = -1;

char *
store_path(void)
{
	return psprintf(strchr(store_name, '/') ? "%s" : "/dev/shm/plancast.%s", store_name);
}

/* It must not look like the name of a store. */
static char *
host_file_path(void)
{
	return psprintf(strchr(store_name, '/') ? "%s.host" : "/dev/shm/plancast-%s.host", store_name);
}

/* Creates the file whole, unless another segment does first. Returns false with errno set. */
static bool
create_host_file(const char *path, const char *token)
{
	char	   *draft = psprintf("%s.XXXXXX", path);
	int			file = mkstemp(draft);
	bool		exists;
	int			cause;

	if (file < 0)
		return false;

	exists = write(file, token, strlen(token)) == (ssize_t) strlen(token) &&
		(link(draft, path) == 0 || errno == EEXIST);

	cause = errno;
	close(file);
	unlink(draft);
	errno = cause;
	return exists;
}

/* Opens the file, creating it with `token` if need be. Reports a failure and returns -1. */
static int
open_host_file(const char *token, int elevel)
{
	char	   *path = host_file_path();
	int			file = open(path, O_RDWR | O_NOFOLLOW);
	struct stat status;

	if (file < 0 && errno == ENOENT && create_host_file(path, token))
		file = open(path, O_RDWR | O_NOFOLLOW);
	if (file < 0)
	{
		ereport(elevel,
				(errcode_for_file_access(),
				 errmsg("gp_plancast could not open \"%s\": %m", path),
				 errhint("Slices go over libpq until plancast.store names a place that the server can write.")));
		return -1;
	}

	/* Anyone can make a file in /dev/shm, and whoever has the token can send plans. */
	if (fstat(file, &status) < 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid() ||
		(status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
	{
		close(file);
		ereport(elevel,
				(errmsg("gp_plancast will not use \"%s\", which is not private to the server's user", path),
				 errhint("Remove the file and restart. Slices go over libpq until then.")));
		return -1;
	}

	return file;
}

/* Returns the file's text without the white space around it, and closes the file. */
static char *
read_token(int file, const char *path)
{
	char	   *token = palloc0(MAX_TOKEN_SIZE + 2);
	ssize_t		size = read(file, token, MAX_TOKEN_SIZE + 1);

	close(file);
	if (size < 0 || size > MAX_TOKEN_SIZE)
		size = 0;

	while (size > 0 && isspace((unsigned char) token[size - 1]))
		size--;
	token[size] = '\0';
	while (isspace((unsigned char) token[0]))
		token++;

	if (token[0] == '\0')
		ereport(WARNING,
				(errmsg("gp_plancast found no token of 1 to %d bytes in \"%s\"", MAX_TOKEN_SIZE, path),
				 errhint("Mend the file and restart. Slices go over libpq until then.")));
	return token;
}

/* Returns the host's token. If there is none it warns, and returns an empty one. */
char *
host_file_read_token(void)
{
	unsigned char random[TOKEN_RANDOM_BYTES];
	char		new_token[2 * TOKEN_RANDOM_BYTES + 1];
	int			file;

	if (token_file[0] != '\0')
	{
		file = open(token_file, O_RDONLY);
		if (file >= 0)
			return read_token(file, token_file);

		ereport(WARNING,
				(errcode_for_file_access(),
				 errmsg("gp_plancast could not open \"%s\": %m", token_file),
				 errhint("Correct plancast.token_file and restart. Slices go over libpq until then.")));
		return "";
	}

	if (!pg_strong_random(random, sizeof(random)))
	{
		ereport(WARNING,
				(errmsg("gp_plancast could not make a random token"),
				 errhint("Set plancast.token_file and restart. Slices go over libpq until then.")));
		return "";
	}
	for (size_t i = 0; i < sizeof(random); i++)
		sprintf(new_token + 2 * i, "%02x", random[i]);

	file = open_host_file(new_token, WARNING);
	return file < 0 ? "" : read_token(file, host_file_path());
}

static struct flock
byte_range(off_t start, off_t length)
{
	return (struct flock) {.l_type = F_WRLCK,.l_whence = SEEK_SET,.l_start = start,.l_len = length};
}

/* Makes this segment known to the host's writer, for as long as this process lives. */
void
host_file_join(void)
{
	struct flock range = byte_range(PostPortNumber * MEMBER_RANGE, MaxConnections);

	/* If the file was removed, it comes back with the token that the QEs have inherited. */
	host_file = open_host_file(host_token, ERROR);

	if (fcntl(host_file, F_SETLK, &range) < 0)
		ereport(ERROR,
				(errmsg("gp_plancast could not lock \"%s\" for port %d: %m",
						host_file_path(), PostPortNumber),
				 errhint("Servers that share a store must have different ports.")));
}

bool
host_file_is_removed(void)
{
	struct stat status;

	return fstat(host_file, &status) == 0 && status.st_nlink == 0;
}

/* Returns true if this process is now the host's writer, which it stays until it exits. */
bool
host_file_try_to_lead(void)
{
	struct flock range = byte_range(0, 1);

	return fcntl(host_file, F_SETLK, &range) == 0;
}

/* The kernel names any one lock in a range, so look on both sides of it. */
static int
count_locked_bytes(off_t start, off_t end)
{
	struct flock found = byte_range(start, end - start);

	if (start >= end || fcntl(host_file, F_GETLK, &found) < 0 || found.l_type == F_UNLCK)
		return 0;

	/* A lock to the end of the file is no segment's. */
	if (found.l_len == 0)
		return 0;

	return count_locked_bytes(start, found.l_start) + found.l_len +
		count_locked_bytes(found.l_start + found.l_len, end);
}

/* The sum of max_connections over the host's segments. A process cannot see its own lock. */
int
host_file_count_connections(void)
{
	return MaxConnections + count_locked_bytes(MEMBER_RANGE, PORT_COUNT * MEMBER_RANGE);
}
