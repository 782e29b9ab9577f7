//! Serving, exporting and warm starts.

use std::fs;

use embersync::checkpoint::SavedTable;
use embersync::{Adagrad, Adam, Checkpoint, ErrorKind, Job, Result, TableSpec};
use embersync_tests::optimizers::list_optimizers;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::{
    DIM, EDGE_IDS, assert_error, create_spec, declare_tables, list_probe_ids, pull_weight_bits, read_states, run_steps,
    save_trained_job, to_bits,
};

#[test]
fn frozen_tables_match_the_training_job() -> Result<()> {
    for optimizer in list_optimizers() {
        let (directory, job, tables) = save_trained_job(optimizer)?;
        run_steps(&job, &tables, 50..400).and(job.save(&directory, &[]))?;
        let checkpoint = Checkpoint::open(&directory)?;
        for (table, saved) in tables.iter().zip(checkpoint.tables()) {
            assert_eq!((saved.len(), saved.steps(), saved.digest()?), (table.len()?, 400, table.digest()?));
            let (ids, snapshot) = (list_probe_ids(saved.spec()), job.snapshot(table)?);
            let (mut rows, mut expected) = (vec![0.0; ids.len() * DIM], vec![0.0; ids.len() * DIM]);
            for frozen in [checkpoint.table(table.name())?, SavedTable::from_snapshot(&snapshot)?.freeze()?] {
                frozen.pull(&ids, &mut rows)?;
                assert_eq!(to_bits(&rows), pull_weight_bits(table)?, "{optimizer:?}");
                frozen.pull_or_zero(&ids, &mut rows).and(table.pull_or_zero(&ids, &mut expected))?;
                assert_eq!(to_bits(&rows), to_bits(&expected));
            }
        }
        assert_error(checkpoint.table("ranged")?.pull(&[220], &mut [0.0; DIM]), ErrorKind::OutOfRange, "id 220");
        assert_error(checkpoint.table("hashed")?.pull(&[1], &mut []), ErrorKind::Invalid, "1 rows of 5 floats");
        assert_error(checkpoint.table("other"), ErrorKind::Mismatch, "no table other");
    }
    Ok(())
}

#[test]
fn warm_start_resets_the_state_for_another_optimizer() -> Result<()> {
    let (directory, first_job, trained) = save_trained_job(Adam::default())?;
    let file = directory.path().join("model.safetensors");
    Checkpoint::open(&directory)?.export(&file)?;
    let reference_job = Job::local()?;
    let expected = declare_tables(&reference_job, Adagrad::default())?;
    for (source, target) in trained.iter().zip(&expected) {
        source.scan(|ids, rows| target.assign(ids, rows).unwrap())?;
    }
    run_steps(&reference_job, &expected, 0..9)?;
    for method in 0..4 {
        let job = Job::builder().servers(2).local()?;
        let tables = declare_tables(&job, Adagrad::default())?;
        run_steps(&job, &tables, 100..100 + method % 2 * 50)?;
        match method {
            0 => job.load_weights(&directory),
            1 => job.import(&file),
            2 => job.load_weights_of(&directory, &["ranged", "hashed"]),
            _ => tables
                .iter()
                .zip(&trained)
                .try_for_each(|(target, source)| job.restore_weights(target, &first_job.snapshot(source)?)),
        }?;
        assert_eq!(pull_weight_bits(&tables[0])?, pull_weight_bits(&trained[0])?);
        run_steps(&job, &tables, 0..9)?;
        assert_eq!(read_states(&tables)?, read_states(&expected)?);
    }
    Ok(())
}

#[test]
fn warm_start_keeps_the_decay_of_unwritten_rows_in_a_larger_table() -> Result<()> {
    let (directory, _first, trained) = save_trained_job(Adam { weight_decay: 0.5, ..Adam::default() })?;
    let job = Job::local()?;
    let larger = job.table("ranged", TableSpec::ranged(1000, DIM))?;
    job.load_weights_of(&directory, &["ranged"])?;
    assert_eq!(job.tables()?.len(), 1);
    for (actual, expected) in pull_weight_bits(&larger)?.into_iter().zip(pull_weight_bits(&trained[1])?) {
        assert!((f32::from_bits(actual) - f32::from_bits(expected)).abs() < 1e-6);
    }
    Ok(())
}

#[test]
fn export_is_a_safetensors_file_of_current_weights() -> Result<()> {
    let (directory, _job, [table, _]) = save_trained_job(Adam::default())?;
    let file = directory.path().join("model.safetensors");
    Checkpoint::open(&directory)?.export(&file)?;
    let bytes = fs::read(&file).unwrap();
    let (tensors, header) = (SafeTensors::deserialize(&bytes).unwrap(), SafeTensors::read_metadata(&bytes).unwrap().1);
    let (ids, rows) = (tensors.tensor("hashed.ids").unwrap(), tensors.tensor("hashed.weights").unwrap());
    assert_eq!((ids.dtype(), rows.dtype(), rows.shape()), (Dtype::I64, Dtype::F32, &[table.len()? as usize, DIM][..]));
    let ids = Vec::from_iter(ids.data().as_chunks().0.iter().map(|id| u64::from_le_bytes(*id)));
    let mut expected = vec![0.0; ids.len() * DIM];
    table.pull(&ids, &mut expected)?;
    assert!(expected.iter().flat_map(|weight| weight.to_le_bytes()).eq(rows.data().iter().copied()));
    assert!(EDGE_IDS.iter().all(|id| ids.contains(id)));
    let metadata = &header.metadata().as_ref().unwrap()["embersync"];
    assert!(metadata.contains(r#""init":{"normal":{"mean":0.0,"std":1.0}},"seed":"18446744073709551613""#));

    assert_error(Checkpoint::open(&directory)?.export(&directory), ErrorKind::Invalid, "not a regular file");
    Checkpoint::open(&directory)?.export(&file)?;
    fs::write(&file, "click,user\n").unwrap();
    assert_error(Checkpoint::open(&directory)?.export(&file), ErrorKind::Invalid, "is not an embersync export");
    assert_eq!(fs::read(&file).unwrap(), b"click,user\n");
    fs::write(&file, &bytes[..bytes.len() - 1]).unwrap();
    assert_error(Job::local()?.import(&file), ErrorKind::Corrupt, "model.safetensors is corrupt");
    Ok(())
}

#[test]
fn third_party_file_is_imported_atomically() -> Result<()> {
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local()?);
    let (file, [table, ranged]) =
        (directory.path().join("external.safetensors"), declare_tables(&job, Adagrad::default())?);
    let import_row = |name: &str, id: i64, value: f32, dtype| {
        let (id, row) = (id.to_le_bytes(), [value.to_le_bytes(); DIM]);
        let tensors = [
            (format!("{name}.ids"), TensorView::new(Dtype::I64, vec![1], &id).unwrap()),
            (format!("{name}.weights"), TensorView::new(dtype, vec![1, DIM], row.as_flattened()).unwrap()),
        ];
        fs::write(&file, safetensors::serialize(tensors, None).unwrap()).unwrap();
        job.import(&file)
    };
    import_row("hashed", -1, 2.0, Dtype::F32).and(import_row("ranged", 3, 2.0, Dtype::F32))?;
    assert_error(import_row("hashed", 1, f32::NAN, Dtype::F32), ErrorKind::Corrupt, "not finite");
    assert_error(import_row("ranged", 220, 1.0, Dtype::F32), ErrorKind::Corrupt, "id 220");
    assert_error(import_row("hashed", 1, 1.0, Dtype::I32), ErrorKind::Invalid, "hashed.weights (F32");
    let mut row = [0.0; DIM];
    table.pull(&[u64::MAX], &mut row)?;
    assert_eq!((row, table.spec()?, ranged.len()?), ([2.0; DIM], create_spec(Adagrad::default()), 1));
    Ok(())
}
