# shellcheck shell=bash disable=SC2016
# Ways to break the protocols, for scripts/test-loom:
#
#   mutation NAME MODEL FILE 'source with «an expression» marked' 'its replacement'
#
# MODEL is the start of the name of the model that must fail. The source must occur once in FILE.

# Dropped fences.
mutation 'no fence after pinning' entries::an_acquire attachment/pin.rs \
    '«fence(SeqCst)»; // Pairs with the fences in `settle`' ''
mutation 'no fence before settling' entries::an_acquire lifecycle/settler.rs \
    '«fence(SeqCst)»; // Pairs with the fence in `Pin::new`, and with itself' ''
mutation 'no fence between seeing CLOSED and the holders' entries::the_last_release \
    lifecycle/settler.rs '«fence(SeqCst)»; // Pairs with the fence in `Pin::new`, now that' ''
mutation 'no fence before confirming a generation' entries::a_recycled_tombstone parts/entries.rs \
    '«fence(Acquire)»;' ''
mutation 'no fence before writing a reason' entries::a_tombstone_never parts/entries.rs \
    '«fence(Release)»;
        store_bytes' ''
mutation 'no fence after announcing a sleep' inboxes::a_task_wakes format/signal.rs \
    '«fence(SeqCst)»; // Pairs with the fence in `raise`' ''
mutation 'no fence before looking for sleepers' waking::of_two_writers format/signal.rs \
    '«fence(SeqCst)»; // Pairs with the fence in `set`' ''
mutation 'no fence after arming a doorbell' inboxes::an_outcome parts/bells.rs \
    '«fence(SeqCst)»; // Pairs with the fences in `ring` and' ''

# Weakened orderings.
mutation 'a relaxed unpin' entries::the_bytes_of_a_cancelled_view parts/entries.rs \
    'fetch_and(!(1 << (slot % 64)), «Release»)' Relaxed
mutation 'a relaxed change of state' entries::a_reader_sees_the_whole parts/entries.rs \
    'compare_exchange(old.0, new.0, «AcqRel»,' Acquire
mutation 'a relaxed unlock' waking::of_two_writers lock/mod.rs \
    'store(LockWord::UNLOCKED.0, «Release»)' Relaxed
mutation 'a relaxed change of an inbox' inboxes::an_outcome parts/inboxes.rs \
    'compare_exchange(old.0, new.0, «AcqRel»,' Acquire

# Steps in the wrong order.
mutation 'checking the word before pinning' entries::an_acquire attachment/pin.rs \
    'let pin = «Self::unconfirmed(attachment, index, word, now_ms)»;' \
    'let same = attachment.store.entries.word(index) == word;
     let pin = Self::unconfirmed(attachment, index, word, now_ms);
     fence(SeqCst);
     return same.then_some(pin)'
mutation 'looking for a task before announcing the sleep' inboxes::a_task_wakes inbox/worker.rs \
    '«signal.announce()»;' \
    'if !ready() { signal.announce(); group.sleep(ticket, self.slot() % WAKE_GROUP_SIZE, longest) }
     return'
mutation 'looking for rounds before holders' entries::a_round_that_races lifecycle/settler.rs \
    '«entries.is_held(index, word, slots)»' \
    'entries.rounds_of(index).next().is_some() || entries.is_held(index, EntryWord(0), slots)'
mutation 'unpinning the plan before linking to it' entries::a_round_that_races \
    attachment/publish.rs '«allocator.collect_freed()»;
        if !request' 'plan_pin = None; allocator.collect_freed()'

# Missing steps.
mutation 'no settle after an unpin' entries::one_claim attachment/pin.rs \
    '«attachment.settler().settle(self.index)»;' ''
mutation 'no settle after a close' entries::an_acquire lifecycle/settler.rs \
    '«self.settle(index)»;' ''
mutation 'no settle of the plan after its round' entries::a_round_keeps lifecycle/settler.rs \
    '«self.settle(plan)»;' ''
mutation 'no count of the threads that share a bit' entries::two_threads lifecycle/holder.rs \
    'if «*count == 0» {' \
    'store.entries.clear_holder(index, self.slot); false'
mutation 'no second look at the sequence of a chain' entries::a_key_is_found parts/table.rs \
    'if «bucket.sequence.load(Relaxed) == sequence» {' true
mutation 'a recoverer that probes the lock without holding it' recovery::a_slow_recoverer \
    lifecycle/sweeper.rs \
    '«locker.try_lock(slot as u64, Mode::Shared)»' 'Ok(!store.slots.is_locked(slot))'
mutation 'no second look after the death of an owner' recovery::what_an_owner handles/reader.rs \
    'Some(«self.find_after_death(key)?»)' 'return Err(writer_died(key))'
mutation 'no second look before taking a vacancy' entries::of_two_lookups handles/cache.rs \
    'if «self.find(key, EntryWord::is_open)?.is_some()» {' false
mutation 'no mark for the rest of a chain' entries::a_key_is_found lock/chains.rs \
    'bucket.marks.store(«marks», Relaxed)' 0
mutation 'no wake-up after freeing' waking::the_last_release parts/freed.rs \
    '«self.signal().raise()»;' false
mutation 'no system call to wake sleepers' waking::a_cancel_wakes format/signal.rs \
    '«futex::wake_all(&self.word, EVERYONE)»;' ''
