/*
 * hostfile.c
 *		The file through which one host's segments find each other.
 *
 * Segments share no memory and no catalog, so they share a small file beside
 * the store, which holds a HostRecord. Only workers write it. QEs read it when
 * they need it, so a mirror that is promoted has no old token to bring along.
 * The first worker on a host makes the file, and the last one removes it.
 *
 * Its byte-range locks, which the kernel drops when a process dies, say who is
 * there:
 *
 *	byte 0							the worker that is the host's writer
 *	byte 1							the coordinator's worker
 *	from port * MEMBER_RANGE		an instance's worker, with one byte for each
 *									connection that the instance allows
 */
#include "gp_plancast.h"

#include <ctype.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "miscadmin.h"
#include "postmaster/postmaster.h"

#define LEADER_BYTE 0
#define COORDINATOR_BYTE 1
#define MEMBER_RANGE ((off_t) 1 << 24)
#define PORT_COUNT 65536
#define TOKEN_RANDOM_BYTES 32

/* The least that a writer accepts. */
#define MIN_TOKEN_SIZE 16

typedef struct HostRecord
{
	char		token[2 * TOKEN_RANDOM_BYTES + 1];	/* unless there is a token file */
	char		address[MAX_ADDRESS_SIZE];	/* as in WRITER_SETTING */
} HostRecord;

/* What the postmaster read from plancast.token_file. */
static const char *operators_token = "";

/* The worker's descriptor. Closing any other for this file would drop its locks. */
static int	host_file = -1;

char *
store_path(void)
{
	return psprintf(strchr(store_name, '/') ? "%s" : "/dev/shm/plancast.%s", store_name);
}

char *
writer_endpoint(const char *address)
{
	return psprintf(strchr(address, ':') ? "[%s]:%d" : "%s:%d", address, writer_port);
}

/* It must not look like the name of a store. */
static char *
host_file_path(void)
{
	return psprintf(strchr(store_name, '/') ? "%s.host" : "/dev/shm/plancast-%s.host", store_name);
}

/* Anyone can make a file in /dev/shm, and whoever has the token can send plans. */
static bool
is_private(int file)
{
	struct stat status;

	return fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == geteuid() &&
		(status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

/* Root may also hand a token file to the server through a group, as it may to `plancast writer`. */
static bool
is_from_root(int file)
{
	struct stat status;

	return fstat(file, &status) == 0 && S_ISREG(status.st_mode) && status.st_uid == 0 &&
		(status.st_mode & (S_IWGRP | S_IXGRP | S_IRWXO)) == 0;
}

/* Returns the file's text without the white space around it, or nothing if it is too long. */
static char *
read_token(int file)
{
	char	   *token = palloc0(MAX_TOKEN_SIZE + 2);
	ssize_t		size = read(file, token, MAX_TOKEN_SIZE + 1);

	if (size < 0 || size > MAX_TOKEN_SIZE)
		size = 0;
	while (size > 0 && isspace((unsigned char) token[size - 1]))
		size--;
	token[size] = '\0';

	/* Some editors begin a file with a byte-order mark. */
	if (strncmp(token, "\xEF\xBB\xBF", 3) == 0)
		token += 3;
	while (isspace((unsigned char) token[0]))
		token++;
	return token;
}

/* In the postmaster. Warns and returns false if the settings leave this host without a token. */
bool
host_load_token_file(void)
{
	const char *fault = NULL;
	const char *token = "";
	int			file;

	if (token_file[0] == '\0')
	{
		if (!start_writer)
			ereport(WARNING,
					(errmsg("gp_plancast will not use this host's store, because it has no token for the writer"),
					 errhint("Set plancast.token_file, or turn plancast.start_writer on.")));
		return start_writer;
	}

	if ((file = open(token_file, O_RDONLY | O_NONBLOCK)) < 0)
		fault = strerror(errno);
	else if (!is_private(file) && !is_from_root(file))
		fault = "it must be the server's user's with mode 0600, or root's with at most 0640";
	else if (strlen(token = read_token(file)) < MIN_TOKEN_SIZE)
		fault = psprintf("it has no token of %d to %d bytes", MIN_TOKEN_SIZE, MAX_TOKEN_SIZE);
	if (file >= 0)
		close(file);

	if (fault == NULL)
		operators_token = token;
	else
		ereport(WARNING,
				(errmsg("gp_plancast cannot use \"%s\": %s", token_file, fault),
				 errhint("Mend the file or plancast.token_file, and restart. Slices go over libpq until then.")));
	return fault == NULL;
}

/* The record is empty if the file has none. */
static HostRecord
read_record(int file)
{
	HostRecord	record;

	if (pread(file, &record, sizeof(record), 0) != sizeof(record))
		memset(&record, 0, sizeof(record));
	record.token[sizeof(record.token) - 1] = '\0';
	record.address[sizeof(record.address) - 1] = '\0';
	return record;
}

/* On a QE. Writes the value of WRITER_SETTING, and cannot fail. */
void
host_describe_writer(char text[WRITER_TEXT_SIZE])
{
	HostRecord	record = {.address = WRITER_ANYWHERE};
	const char *token = token_file[0] != '\0' ? operators_token : record.token;
	int			file = start_writer ? open(host_file_path(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK) : -1;

	if (file >= 0)
	{
		if (is_private(file))
			record = read_record(file);
		close(file);
	}

	if (token[0] == '\0' || strcmp(record.address, WRITER_IMPOSSIBLE) == 0)
		strlcpy(text, record.address, WRITER_TEXT_SIZE);
	else
		snprintf(text, WRITER_TEXT_SIZE, "%s %s", record.address, token);
}

/* The rest is for workers. */
const char *
host_token(void)
{
	HostRecord	record = read_record(host_file);

	return token_file[0] != '\0' ? operators_token : pstrdup(record.token);
}

/* Creates the file whole, unless another worker does first. Returns false with errno set. */
static bool
create_host_file(const char *path)
{
	HostRecord	record = {.address = WRITER_ANYWHERE};
	unsigned char random[TOKEN_RANDOM_BYTES];
	char	   *draft = psprintf("%s.XXXXXX", path);
	int			file;
	bool		exists;
	int			cause;

	if (!pg_strong_random(random, sizeof(random)) || (file = mkstemp(draft)) < 0)
		return false;
	for (size_t i = 0; i < sizeof(random); i++)
		sprintf(record.token + 2 * i, "%02x", random[i]);

	exists = write(file, &record, sizeof(record)) == sizeof(record) &&
		(link(draft, path) == 0 || errno == EEXIST);

	cause = errno;
	close(file);
	unlink(draft);
	errno = cause;
	return exists;
}

/* Opens the file, creating it if need be. Returns what is wrong, or NULL. */
static const char *
open_host_file(const char *path)
{
	host_file = open(path, O_RDWR | O_NOFOLLOW);
	if (host_file < 0 && errno == ENOENT && create_host_file(path))
		host_file = open(path, O_RDWR | O_NOFOLLOW);
	if (host_file < 0)
		return strerror(errno);
	if (!is_private(host_file))
		return "it is not private to the server's user";

	/* It is not a record that a worker wrote. Without a name, the file is made anew. */
	if (read_record(host_file).token[0] == '\0')
		unlink(path);
	return NULL;
}

static struct flock
byte_range(off_t start, off_t length)
{
	return (struct flock) {.l_type = F_WRLCK,.l_whence = SEEK_SET,.l_start = start,.l_len = length};
}

static bool
try_to_lock(off_t start, off_t length)
{
	struct flock range = byte_range(start, length);

	return fcntl(host_file, F_SETLK, &range) == 0;
}

/*
 * Makes this instance known to the host's writer, for as long as this process
 * lives. Returns false if it cannot, and logs why if `logs_failure`.
 */
bool
host_file_join(bool logs_failure)
{
	const char *path = host_file_path();
	const char *fault = open_host_file(path);

	if (fault == NULL && !try_to_lock(PostPortNumber * MEMBER_RANGE, MaxConnections))
		fault = "another server with the same port has it";
	if (fault == NULL)
	{
		if (IS_QUERY_DISPATCHER())
			(void) try_to_lock(COORDINATOR_BYTE, 1);
		return true;
	}

	if (logs_failure)
		ereport(LOG,
				(errmsg("gp_plancast cannot use \"%s\": %s", path, fault),
				 errhint("Remove the file, or give this cluster another plancast.port or plancast.store. Slices go over libpq until then.")));
	if (host_file >= 0)
		close(host_file);
	host_file = -1;
	return false;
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
	return try_to_lock(LEADER_BYTE, 1);
}

/* Tells QEs where the writer is. If the write fails, their slices go over libpq. */
void
host_file_set_address(const char *address)
{
	char		field[MAX_ADDRESS_SIZE] = "";

	strlcpy(field, address, sizeof(field));
	if (pwrite(host_file, field, sizeof(field), offsetof(HostRecord, address)) < 0)
		elog(LOG, "gp_plancast could not write \"%s\": %m", host_file_path());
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

bool
host_file_has_coordinator(void)
{
	return IS_QUERY_DISPATCHER() || count_locked_bytes(COORDINATOR_BYTE, COORDINATOR_BYTE + 1) > 0;
}

/*
 * Of workers that leave at once, the last to unlock finds nobody else. One that
 * joins just then finds that the file has been removed, and starts again.
 */
void
host_file_leave(void)
{
	struct flock everything = {.l_type = F_UNLCK,.l_whence = SEEK_SET};

	(void) fcntl(host_file, F_SETLK, &everything);
	if (!host_file_is_removed() && count_locked_bytes(0, PORT_COUNT * MEMBER_RANGE) == 0)
		unlink(host_file_path());
}
