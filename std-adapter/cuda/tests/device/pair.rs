//! Two jobs that get the same calls: one in host memory, and one through the calls on the device.

use embersync::cuda::{Device, DeviceBags, DeviceBuffer, DevicePull, DevicePush, DeviceRows, Stream};
use embersync::{Bags, Content, Job, Pooling, Result, Table, TableSpec};

/// The SplitMix64 generator.
pub(crate) struct Random(pub(crate) u64);

impl Random {
    pub(crate) fn sample_below(&mut self, end: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        ((mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb) >> 32) as usize % end
    }

    /// Ids below `end`, of which low ones are frequent.
    pub(crate) fn sample_ids(&mut self, id_count: usize, end: usize) -> Vec<u64> {
        Vec::from_fn(id_count, |_| (0..3).fold(end - 1, |max_id, _| self.sample_below(max_id + 1)) as u64)
    }

    /// Floats of many magnitudes, so that a sum depends on its order, and zeros of both signs.
    pub(crate) fn sample_floats(&mut self, len: usize) -> Vec<f32> {
        Vec::from_fn(len, |_| match self.sample_below(16) {
            0 => 0.0,
            1 => -0.0,
            exponent => (self.sample_below(1 << 24) as f32 / (1 << 23) as f32 - 1.0) / (1 << exponent) as f32,
        })
    }
}

/// One lookup and its gradients.
#[derive(Clone, Default)]
pub(crate) struct Batch {
    pub(crate) table: usize,
    pub(crate) ids: Vec<u64>,
    pub(crate) offsets: Option<Vec<usize>>,
    pub(crate) weights: Option<Vec<f32>>,
    pub(crate) pooling: Pooling,
    pub(crate) gradients: Vec<f32>,
}

impl Batch {
    fn get_bags(&self) -> Option<Bags<'_>> {
        self.offsets.as_deref().map(|offsets| Bags { offsets, weights: self.weights.as_deref(), pooling: self.pooling })
    }
}

/// A batch in device memory. Its rows are the gradients, or receive the output.
pub(crate) struct DeviceBatch {
    ids: DeviceBuffer<u64>,
    offsets: Option<DeviceBuffer<u64>>,
    weights: Option<DeviceBuffer<f32>>,
    pooling: Pooling,
    pub(crate) rows: DeviceBuffer<f32>,
}

impl DeviceBatch {
    pub(crate) fn new(device: &Device, batch: &Batch) -> Self {
        let convert_offsets = |offsets: &Vec<usize>| Vec::from_iter(offsets.iter().map(|&offset| offset as u64));
        Self {
            ids: DeviceBuffer::new(device, &batch.ids).unwrap(),
            offsets: batch
                .offsets
                .as_ref()
                .map(|offsets| DeviceBuffer::new(device, &convert_offsets(offsets)).unwrap()),
            weights: batch.weights.as_ref().map(|weights| DeviceBuffer::new(device, weights).unwrap()),
            pooling: batch.pooling,
            rows: DeviceBuffer::new(device, &batch.gradients).unwrap(),
        }
    }

    pub(crate) fn as_pull(&self) -> DevicePull<'_> {
        let (weights, pooling) = (self.weights.as_ref().map(DeviceBuffer::as_slice), self.pooling);
        let bags = self.offsets.as_ref().map(|offsets| DeviceBags { offsets: offsets.as_slice(), weights, pooling });
        DevicePull { bags, ..DevicePull::new(self.ids.as_slice(), DeviceRows::packed(self.rows.as_slice())) }
    }

    pub(crate) fn as_push(&self) -> DevicePush<'_> {
        self.as_pull().with_gradients(DeviceRows::packed(self.rows.as_slice()))
    }
}

pub(crate) struct JobPair {
    pub(crate) device: Device,
    pub(crate) host_job: Job,
    pub(crate) device_job: Job,
    /// The table of each job, in that order.
    pub(crate) tables: Vec<[Table; 2]>,
}

#[track_caller]
pub(crate) fn assert_same_bits(actual: &[f32], expected: &[f32], table: &Table) {
    assert_eq!(actual.len(), expected.len());
    if let Some(index) =
        actual.iter().zip(expected).position(|(actual, expected)| actual.to_bits() != expected.to_bits())
    {
        panic!("float {index} is {:e}, expected {:e}, in {:?}", actual[index], expected[index], table.spec());
    }
}

impl JobPair {
    pub(crate) fn new(device: Device, specs: impl IntoIterator<Item = TableSpec>) -> Self {
        let (host_job, device_job) = (Job::local().unwrap(), Job::local().unwrap());
        let tables = Vec::from_iter(specs.into_iter().enumerate().map(|(index, spec)| {
            let name = format!("table-{index}");
            device_job.set_table_device(&name, Some(&device)).unwrap();
            [&host_job, &device_job].map(|job| job.table(&name, spec).unwrap())
        }));
        Self { device, host_job, device_job, tables }
    }

    fn upload_batches(&self, batches: &[Batch]) -> Vec<(&Table, DeviceBatch)> {
        batches.iter().map(|batch| (&self.tables[batch.table][1], DeviceBatch::new(&self.device, batch))).collect()
    }

    /// The rows of each of `batches`, from one call on the device.
    pub(crate) fn pull_on_device(&self, batches: &[Batch]) -> Result<Vec<Vec<f32>>> {
        let batches = self.upload_batches(batches);
        let pulls = Vec::from_iter(batches.iter().map(|(table, batch)| (*table, batch.as_pull())));
        self.device_job.pull_on_device(Stream::DEFAULT, &pulls)?;
        batches.iter().map(|(_, batch)| batch.rows.to_vec()).collect()
    }

    pub(crate) fn step_on_device(&self, batches: &[Batch]) -> Result<()> {
        let batches = self.upload_batches(batches);
        let pushes = Vec::from_iter(batches.iter().map(|(table, batch)| (*table, batch.as_push())));
        self.device_job.step_on_device(Stream::DEFAULT, &pushes)
    }

    /// Applies `batches` with host memory as arguments, in the host job if `side` is 0 and otherwise in the other.
    pub(crate) fn step_from_host(&self, side: usize, batches: &[Batch]) {
        for batch @ Batch { ids, gradients, .. } in batches {
            let table = &self.tables[batch.table][side];
            batch
                .get_bags()
                .map_or_else(|| table.push(ids, gradients), |bags| table.push_bags(ids, bags, gradients))
                .unwrap();
        }
        [&self.host_job, &self.device_job][side].step().unwrap();
    }

    #[track_caller]
    pub(crate) fn check_lookups(&self, batches: &[Batch]) {
        for (batch, actual) in batches.iter().zip(self.pull_on_device(batches).unwrap()) {
            let (table, mut expected) = (&self.tables[batch.table][0], vec![0.0; batch.gradients.len()]);
            match batch.get_bags() {
                Some(bags) => table.pull_bags(&batch.ids, bags, &mut expected).unwrap(),
                None => table.pull(&batch.ids, &mut expected).unwrap(),
            }
            assert_same_bits(&actual, &expected, table);
        }
    }

    /// Compares the lookups of `batches`, and applies them as one step to both jobs.
    #[track_caller]
    pub(crate) fn train(&self, batches: &[Batch]) {
        self.check_lookups(batches);
        self.step_on_device(batches).unwrap();
        self.step_from_host(0, batches);
    }

    /// Compares the counts of all tables, and the stored and current values of the rows with `ids`.
    #[track_caller]
    pub(crate) fn check_tables(&self, ids: &[u64]) {
        for tables in &self.tables {
            let [expected, actual] = tables.each_ref().map(|table| (table.len().unwrap(), table.steps().unwrap()));
            assert_eq!(actual, expected, "{:?}", tables[0].spec());
            let layout = tables[0].spec().unwrap().layout();
            for content in [Content::Weights, Content::WithState, Content::Record] {
                let [expected, actual] =
                    [(&self.host_job, &tables[0]), (&self.device_job, &tables[1])].map(|(job, table)| {
                        let mut rows = vec![0.0; ids.len() * layout.width(content)];
                        job.pull(&mut [table.rows(ids, &mut rows).content(content)]).map(|()| rows).unwrap()
                    });
                assert_same_bits(&actual, &expected, &tables[0]);
            }
        }
    }

    /// A batch of `ids` without bags, with random gradients.
    pub(crate) fn create_batch(&self, random: &mut Random, table: usize, ids: Vec<u64>) -> Batch {
        Batch {
            table,
            gradients: random.sample_floats(ids.len() * self.tables[table][0].dim()),
            ids,
            ..Batch::default()
        }
    }

    /// A batch of `ids` that has, at random, bags of any length, weights and either pooling.
    pub(crate) fn sample_batch(&self, random: &mut Random, table: usize, ids: Vec<u64>) -> Batch {
        if random.sample_below(2) == 0 {
            return self.create_batch(random, table, ids);
        }
        let mut offsets = Vec::from_fn(random.sample_below(6), |_| random.sample_below(ids.len() + 1));
        offsets.extend([0, ids.len()]);
        offsets.sort_unstable();
        Batch {
            table,
            weights: (random.sample_below(2) == 0).then(|| random.sample_floats(ids.len())),
            pooling: [Pooling::Sum, Pooling::Mean][random.sample_below(2)],
            gradients: random.sample_floats((offsets.len() - 1) * self.tables[table][0].dim()),
            offsets: Some(offsets),
            ids,
        }
    }
}
