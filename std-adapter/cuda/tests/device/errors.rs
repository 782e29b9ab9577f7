//! Calls that the host or the device rejects, and the state that they leave.

use embersync::ErrorKind::{Closed, Full, Invalid, Io, NotFinite, OutOfRange};
use embersync::cuda::{Device, Stream};
use embersync::{Adam, Init, Job, Sgd, TableSpec};

use crate::pair::{Batch, DeviceBatch, JobPair, Random};
use crate::{ADAM, assert_error, open_device};

#[test]
fn a_rejected_step_changes_no_table_and_later_steps_match() {
    let adam = Adam { weight_decay: 0.1, ..ADAM };
    let specs = [TableSpec::ranged(600, 4), TableSpec::hashed(3)];
    let pair = JobPair::new(open_device(), specs.map(|spec| spec.init(Init::Constant(1.0)).optimizer(adam, 0.1)));
    let (mut random, all_ids) = (Random(0), Vec::from_iter(0..600));
    let mut create_batches = |ids: &[u64]| Vec::from_fn(2, |index| pair.create_batch(&mut random, index, ids.to_vec()));
    pair.train(&create_batches(&all_ids));
    let long_ids = Vec::from_iter([7, 9].into_iter().chain([8; 300]));
    // The history discards steps from about step 100, so some of these steps also reverse that.
    for step in 0..120 {
        let short_ids = [1, 2, 2, 20 + step];
        let mut batches = create_batches(if step == 1 { &long_ids } else { &short_ids });
        match step % 5 {
            0 => batches[1].gradients[0] = f32::NAN,
            1 => batches[0].gradients[11] = 1e20,
            2 => batches[0].ids[0] = 600,
            3 => batches[1].offsets = Some(vec![0, 3, 2, 9, 4]),
            _ => batches[0].ids[3] = u64::MAX,
        }
        let (kind, expected_text) = [
            (NotFinite, "table table-1: a gradient is not finite"),
            (NotFinite, "table table-0: a gradient is not finite"),
            (OutOfRange, "id 600 is outside table table-0, which has 600 rows"),
            (Invalid, "table table-1: offsets must"),
            (OutOfRange, "is outside table table-0"),
        ][step as usize % 5];
        pair.step_on_device(&batches).unwrap();
        // Lookups see the tables without the rejected step, before the host reads the error.
        pair.check_lookups(&create_batches(&[1, 2, 19 + step, 599]));
        if step % 30 == 0 {
            pair.check_tables(&all_ids);
        }
        let result = if step % 2 == 0 {
            pair.step_on_device(&create_batches(&[5]))
        } else {
            pair.device_job.synchronize_device()
        };
        assert_error(result, kind, expected_text);
        pair.train(&create_batches(&[1, 20 + step, step]));
    }
    pair.check_tables(&all_ids);
    pair.device_job.finish().unwrap();
}

#[test]
fn an_id_out_of_range_reads_as_nan_and_is_reported_by_finish() {
    let pair = JobPair::new(open_device(), [TableSpec::ranged(4, 1)]);
    let rows = pair.pull_on_device(&[Batch { ids: vec![3, 4], gradients: vec![1.0; 2], ..Batch::default() }]).unwrap();
    assert!(rows[0][0] == 0.0 && rows[0][1].is_nan(), "{rows:?}");
    assert_error(pair.device_job.finish(), OutOfRange, "id 4 is outside table table-0, which has 4 rows");
}

#[test]
fn a_row_that_overflows_fails_the_job() {
    let pair = JobPair::new(open_device(), [TableSpec::hashed(1).optimizer(Sgd::default(), 1e30)]);
    pair.step_on_device(&[Batch { ids: vec![5, 77], gradients: vec![0.0, 1e19], ..Batch::default() }]).unwrap();
    let expected_text = "row 77 of table table-0 is not finite after step 1";
    assert_error(pair.device_job.synchronize_device(), NotFinite, expected_text);
    assert_error(pair.tables[0][1].len(), NotFinite, expected_text);
}

#[test]
fn the_host_rejects_wrong_lengths_and_unsuitable_tables() {
    let spec = TableSpec::hashed(2);
    let pair = JobPair::new(open_device(), [spec.optimizer(Sgd::default(), 1.0), spec]);
    let batch = Batch { ids: vec![1], gradients: vec![1.0; 2], ..Batch::default() };
    assert_error(pair.step_on_device(&[Batch { ids: vec![1, 2], ..batch.clone() }]), Invalid, "2 rows of 2 floats");
    assert_error(pair.pull_on_device(&[Batch { offsets: Some(vec![0]), ..batch.clone() }]), Invalid, "offsets must");
    let weighted = Batch { offsets: Some(vec![0, 1]), weights: Some(vec![1.0; 2]), ..batch.clone() };
    assert_error(pair.step_on_device(&[weighted]), Invalid, "weights must have length 1, got 2");
    assert_error(
        pair.step_on_device(&[batch.clone(), Batch { table: 1, ..batch.clone() }]),
        Invalid,
        "has no optimizer",
    );
    pair.check_tables(&[1]);

    let (job, device_batch) = (&pair.device_job, DeviceBatch::new(&pair.device, &batch));
    let pull_table = |job: &Job, table| job.pull_on_device(Stream::DEFAULT, &[(table, device_batch.as_pull())]);
    let host_table = job.table("host", spec).unwrap();
    assert!(job.supports_device_calls(&pair.tables[0][1]) && !job.supports_device_calls(&host_table));
    assert_error(pull_table(job, &host_table), Invalid, "table host is not stored on a device");
    assert_error(job.set_table_device("host", Some(&pair.device)), Invalid, "table host already exists");
    job.drop_table("table-1").unwrap();
    assert_error(pull_table(job, &pair.tables[1][1]), Closed, "was dropped");

    let sharded_job = Job::builder().servers(2).local().unwrap();
    sharded_job.set_table_device("items", Some(&pair.device)).unwrap();
    let table = sharded_job.table("items", spec).unwrap();
    assert_error(pull_table(&sharded_job, &table), Invalid, "need 1 worker and 1 shard, got 1 and 2");
}

#[test]
fn running_out_of_memory_rejects_the_step_and_the_table_can_be_saved() {
    let pair = JobPair::new(Device::emulate(400_000), [TableSpec::hashed(64).optimizer(ADAM, 0.1)]);
    let (mut random, mut first_id) = (Random(1), 0);
    let error = loop {
        let batches = [pair.create_batch(&mut random, 0, Vec::from_iter(first_id..first_id + 16))];
        if let Err(error) = pair.step_on_device(&batches).and_then(|()| pair.device_job.synchronize_device()) {
            break error;
        }
        pair.step_from_host(0, &batches);
        first_id += 16;
    };
    assert_error(Err::<(), _>(error), Full, "new rows exceed the device's memory");
    assert!(first_id >= 160, "only {first_id} rows fit");
    pair.train(&[pair.create_batch(&mut random, 0, vec![0, 1, 2])]);
    let (directory, job) = (tempfile::tempdir().unwrap(), Job::local().unwrap());
    pair.device_job.save(directory.path(), b"").unwrap();
    job.load(directory.path()).unwrap();
    assert_eq!(job.open_table("table-0").unwrap().digest().unwrap(), pair.tables[0][0].digest().unwrap());

    pair.device_job.set_table_device("large", Some(&pair.device)).unwrap();
    assert_error(pair.device_job.table("large", TableSpec::ranged(1 << 20, 8)), Full, "out of device memory");
}

#[test]
fn opening_a_missing_device_is_an_error() {
    let error = Device::open(1 << 20).unwrap_err();
    let expected_text = if error.kind() == Io { "CUDA is unavailable" } else { "there is no CUDA device 1048576" };
    assert!(error.message().contains(expected_text), "{error:?}");
}
