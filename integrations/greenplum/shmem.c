/*
 * shmem.c
 *		The module's pieces of the server's own shared memory.
 */
#include "gp_plancast.h"

#include "storage/ipc.h"
#include "storage/shmem.h"

/* One for each caller of shmem_reserve(). */
#define MAX_PIECES 3

typedef struct Piece
{
	const char *name;
	Size		size;
	void		(*attach) (void *memory);
} Piece;

static Piece pieces[MAX_PIECES];
static int	piece_count;
static shmem_startup_hook_type next_shmem_startup;

static void
create_pieces(void)
{
	if (next_shmem_startup != NULL)
		next_shmem_startup();

	for (int i = 0; i < piece_count; i++)
	{
		bool		existed;
		void	   *memory = ShmemInitStruct(pieces[i].name, pieces[i].size, &existed);

		pieces[i].attach(memset(memory, 0, pieces[i].size));
	}
}

/* The postmaster calls `attach` with zeroed memory as it starts, and again after a crash. */
void
shmem_reserve(const char *name, Size size, void (*attach) (void *memory))
{
	if (piece_count == 0)
	{
		next_shmem_startup = shmem_startup_hook;
		shmem_startup_hook = create_pieces;
	}

	RequestAddinShmemSpace(size);
	pieces[piece_count++] = (Piece) {name, size, attach};
}
