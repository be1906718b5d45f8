# shellcheck shell=bash disable=SC2016
# Ways to break the protocols, for scripts/test-loom:
#
#   mutation NAME MODEL FILE 'source with «an expression» marked' 'its replacement'
#
# MODEL is the start of the name of the model that must fail. The source must occur once in FILE.

# Dropped fences.
mutation 'no fence after pinning' entries::an_acquire attachment.rs \
    '«fence(SeqCst)»; // Pairs with the fences in `settle` and' ''
mutation 'no fence before settling' entries::an_acquire entry.rs \
    'in other settlers.
        «fence(SeqCst)»' ''
mutation 'no fence between seeing CLOSED and the holders' entries::the_last_release entry.rs \
    'after CLOSED was seen.
                    «fence(SeqCst)»' ''
mutation 'no fence before confirming a generation' entries::a_recycled_tombstone entry.rs \
    '«fence(Acquire)»; // Pairs with the release fences' ''
mutation 'no fence before writing a reason' entries::a_tombstone_never entry.rs \
    '«fence(Release)»;' ''
mutation 'no fence after announcing a sleep' inboxes::a_task_wakes signal.rs \
    '«fence(SeqCst)»; // Pairs with the fence in `raise`' ''
mutation 'no fence before looking for sleepers' waking::of_two_writers signal.rs \
    '«fence(SeqCst)»; // Pairs with the fence in `set`' ''
mutation 'no fence after arming a doorbell' inboxes::an_outcome doorbell.rs \
    '«fence(SeqCst)»; // Pairs with the fences in `ring` and' ''

# Weakened orderings.
mutation 'a relaxed unpin' entries::the_bytes_of_a_cancelled_view entry.rs \
    'fetch_and(!(1 << (slot % 64)), «Release»)' Relaxed
mutation 'a relaxed change of state' entries::a_reader_sees_the_whole entry.rs \
    'compare_exchange(old.0, new.0, «AcqRel»,' Acquire
mutation 'a relaxed unlock' waking::of_two_writers lock.rs \
    'lock.store(0, «Release»)' Relaxed
mutation 'a relaxed change of an inbox' inboxes::an_outcome inbox.rs \
    'word.fetch_update(«AcqRel»,' Acquire

# Steps in the wrong order.
mutation 'checking the word before pinning' entries::an_acquire attachment.rs \
    'let pin = «self.hold(index, word, now_ms)»;' \
    'let same = self.segment.word(index) == word; let pin = self.hold(index, word, now_ms); fence(SeqCst); return same.then_some(pin)'
mutation 'looking for a task before announcing the sleep' inboxes::a_task_wakes inbox.rs \
    '«signal.announce()»;' \
    'if !ready() { signal.announce(); gang.sleep(ticket, self.slot % GANG_SIZE, longest) } return'
mutation 'looking for rounds before holders' entries::a_round_that_races entry.rs \
    'if «self.is_held(index, word)» {' \
    'self.rounds_of(index).next().is_some() || self.is_held(index, Word(0))'
mutation 'unpinning the plan before linking to it' entries::a_round_that_races publish.rs \
    '«segment.collect_freed()»;' 'drop(_plan_pin); segment.collect_freed()'

# Missing steps.
mutation 'no settle after an unpin' entries::one_claim attachment.rs \
    '«segment.settle(self.index)»;' ''
mutation 'no settle after a close' entries::an_acquire entry.rs \
    '«self.settle(index)»;
        self.wake_bucket' ''
mutation 'no settle of the plan after its round' entries::a_round_keeps entry.rs \
    '«self.settle(plan)»;' ''
mutation 'no count of the threads that share a bit' entries::two_threads attachment.rs \
    'if «*count == 0» {' \
    'segment.clear_holder(self.index, *slot); false'
mutation 'no second look at the sequence of a chain' entries::a_key_is_found table.rs \
    'if «bucket.sequence.load(Relaxed) == sequence» {' true
mutation 'a recoverer that probes the lock without holding it' recovery::a_slow_recoverer recovery.rs \
    '«locker.try_lock(slot as u64, Mode::Shared)»' 'Ok(!liveness::is_held(&self.file, slot as u64))'
mutation 'no second look after the death of an owner' recovery::what_an_owner reader.rs \
    'Some(«self.find_after_death(key)?»)' 'return Err(writer_died(key))'
mutation 'no mark for the rest of a chain' entries::a_key_is_found table.rs \
    'bucket.marks.store(«marks», Relaxed)' 0
mutation 'no wake-up after freeing' waking::the_last_release entry.rs \
    '«self.status().space.raise()»;' false
mutation 'no system call to wake sleepers' waking::a_cancel_wakes signal.rs \
    '«futex::wake_all(&self.word, EVERYONE)»;' ''
