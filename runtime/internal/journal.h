/* For the bindings: undoing a step's writes to tensors, and what is known of a tensor's contents. */
#pragma once

#include <ddprt.h>

#pragma GCC visibility push(default)

/* The journal keeps what a storage held before its first write, unless the storage was made since `begin`. */
typedef enum { DDPRT_WHILE_RECORDING, DDPRT_ALWAYS, DDPRT_NEVER } ddprt_journaling;

typedef struct ddprt_journal ddprt_journal;

ddprt_status ddprt_journal_new(ddprt_journal **journal);
void ddprt_journal_free(ddprt_journal *journal);
/* Selects the journal that later writes go to, or none with NULL. Each engine has its own. */
void ddprt_journal_use(ddprt_journal *journal, bool is_recording);
void ddprt_journal_begin(ddprt_journal *journal);
/* Until the next `begin`, only DDPRT_ALWAYS storages are kept. */
void ddprt_journal_stop_recording(ddprt_journal *journal);
/* When writes to the tensor's storage are journaled. The default is DDPRT_WHILE_RECORDING. */
void ddprt_journal_cover(ddprt_tensor *tensor, ddprt_journaling when);
/* Also undoes the closing of this handle, and writes through a pointer that was taken earlier. The caller must not free
 * the handle before the journal ends. */
ddprt_status ddprt_journal_keep(ddprt_tensor *tensor);
/* Puts back the storages of one kind, and with DDPRT_WHILE_RECORDING the handles too. */
ddprt_status ddprt_journal_undo(ddprt_journal *journal, ddprt_journaling which);
void ddprt_journal_end(ddprt_journal *journal);

/* ---- For a device whose flag the host has not read ---- */

/* Until the journal ends, the optimizers' kernels do nothing if the flag is up, and what they write is not kept. */
void ddprt_journal_guard(ddprt_journal *journal, const ddprt_tensor *flag);
/* Queues the putting back of the storages on the flag's device, if the flag is up, and forgets them. Without
 * `with_recorded` it puts back only the DDPRT_ALWAYS ones, and forgets the recorded writes. */
ddprt_status ddprt_journal_undo_if(ddprt_journal *journal, const ddprt_tensor *flag, bool with_recorded);
/* Ends the journal, but keeps what is left for `settle`. Returns whether that has any storage, and not only handles. */
bool ddprt_journal_postpone(ddprt_journal *journal);
ddprt_status ddprt_journal_settle(ddprt_journal *journal, bool undoes);

/* It rises whenever the tensor's storage is written. */
double ddprt_tensor_version(const ddprt_tensor *tensor);
/* It rises whenever the storage is read. */
double ddprt_tensor_reads(const ddprt_tensor *tensor);
/* Says that an f32 tensor holds no inf or NaN. That is remembered until it is written, if it is remembered of all the
 * storage before it. */
void ddprt_tensor_note_finite(const ddprt_tensor *tensor);
bool ddprt_tensor_is_known_finite(const ddprt_tensor *tensor);

#pragma GCC visibility pop
