//! `Buffer` and `Heap`.

use std::alloc::System;
use std::mem::MaybeUninit;
use std::rc::Rc;

use embersync_core::memory::{ALIGN, Buffer, Heap, Memory, bytes_for};
use embersync_core::{ErrorKind, Result};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LIMIT: usize = 100;

/// Applies `operations` to `buffer` and to a `Vec`, and checks that they stay equal and that no value leaks.
fn compare_with_vec(mut buffer: Buffer<'_, (usize, Rc<()>)>, operations: &[(u8, usize)]) {
    let (mut expected, counter) = (Vec::new(), Rc::new(()));
    for &(operation, operand) in operations {
        let value = (operand, Rc::clone(&counter));
        match operation {
            0 => {
                assert_eq!(buffer.push(value).is_ok(), expected.len() < LIMIT);
                expected.push(operand);
                expected.truncate(LIMIT);
            }
            1 => assert_eq!(buffer.pop().map(|value| value.0), expected.pop()),
            2 => {
                buffer.truncate(operand);
                expected.truncate(operand);
            }
            3 if operand <= LIMIT => {
                buffer.resize(operand, value).unwrap();
                expected.resize(operand, operand);
            }
            _ => assert_eq!(buffer.reserve(operand).is_ok(), operand <= LIMIT),
        }
        assert!(buffer.iter().map(|value| &value.0).eq(&expected));
    }
    assert_eq!(Rc::strong_count(&counter), 1 + expected.len());
    drop(buffer);
    assert_eq!(Rc::strong_count(&counter), 1);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 64,
        ..Default::default()
    })]

    #[test]
    fn a_buffer_behaves_like_a_vec(operations in prop::collection::vec((0u8..5, 0..LIMIT + 10), 0..60)) {
        for heap in [Heap::new(usize::MAX), Heap::with_allocator(usize::MAX, System)] {
            compare_with_vec(Memory::growable(heap.clone()).buffer(LIMIT).unwrap(), &operations);
            prop_assert_eq!(heap.used(), 0);
        }
        let mut storage = vec![MaybeUninit::uninit(); bytes_for::<(usize, Rc<()>)>(LIMIT) + ALIGN];
        compare_with_vec(Memory::lent(&mut storage[1..]).buffer(LIMIT).unwrap(), &operations);
    }
}

#[test]
fn failed_growth_keeps_the_values() -> Result<()> {
    let heap = Heap::new(4096);
    let mut buffer = Memory::growable(heap.clone()).buffer::<u64>(usize::MAX)?;
    buffer.extend_from_slice(&[1, 2, 3])?;
    for len in [1024, usize::MAX / 8, usize::MAX] {
        assert_eq!(buffer.resize_for_overwrite(len).unwrap_err().kind(), ErrorKind::Full);
    }
    buffer.resize_for_overwrite(40)?;
    assert_eq!((&buffer[..3], &buffer[3..]), (&[1, 2, 3][..], &[0; 37][..]));
    drop(buffer);
    assert_eq!(heap.used(), 0);
    Ok(())
}
