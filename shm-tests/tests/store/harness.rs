//! The harness must be able to fail.

use plancast::Keep;
use shm_tests::*;

#[test]
#[should_panic(expected = "is not empty")]
fn a_scene_that_ends_with_an_entry_fails() {
    let scene = Scene::new();
    publish(&scene.store().writer().unwrap(), KEY, 10, 1);
}

#[test]
#[should_panic(expected = "out of cheese")]
fn a_panic_in_a_child_fails_the_test_with_its_message() {
    Scene::empty().spawn(|_| panic!("out of cheese")).join();
}

#[test]
fn a_stopped_process_answers_once_it_is_resumed() {
    let echo = Scene::empty().spawn(|me| {
        me.send(&(me.recv::<u32>() + 1));
        me.pause();
        Ok(())
    });
    echo.stop();
    echo.send(&41);
    echo.resume();
    assert_eq!(echo.recv::<u32>(), 42);
    echo.paused();
    echo.kill();
}

#[test]
fn a_process_in_new_namespaces_can_be_stopped_and_killed() {
    if !privileged() {
        return;
    }
    let all = [
        Namespace::Pid,
        Namespace::Mount,
        Namespace::Net,
        Namespace::Time(60),
    ];

    let init = Scene::empty().spawn_in(&all, |me| {
        me.send(&std::process::id());
        me.pause();
        Ok(())
    });

    assert_eq!(init.recv::<u32>(), 1);
    init.stop();
    init.kill();
}

#[test]
#[should_panic(expected = "duplicate key")]
fn an_error_is_not_hidden_by_the_entries_that_it_leaves() {
    let scenario = || -> Outcome {
        let scene = Scene::new();
        let writer = scene.store().writer()?;
        publish(&writer, KEY, 10, 1);
        Ok(writer.publish(KEY, "again", Keep::claims(1), PATIENCE)?)
    };
    scenario().unwrap();
}
