// Copying between folders and buckets, and the requests beneath it.

#include "io/retrying_bucket.hpp"
#include "store/copy_files.hpp"
#include "support/core_test.hpp"
#include "support/memory_bucket.hpp"

namespace stepkeep::test {
namespace {

class FilesInABucket : public WithRanks {
 protected:
  static void refuse_for_now() {
    throw Error(ErrorCode::io, "busy",
                std::make_error_code(std::errc::resource_unavailable_try_again));
  }

  Cloud cloud;
  std::unique_ptr<FileSystem> files =
      route_addresses(system_files(), cloud.environment().open_bucket, 0);
  Disk disk{*files};
  const Path address = "s3://bucket/run/copy";
};

TEST_F(FilesInABucket, GoUpAndComeDownWithOneRequestForEachPart) {
  const auto large = std::string(16 << 20, 'a') + "end";
  write_file(root / "from/large", large);
  write_file(root / "from/deep/empty", "");
  std::map<std::string, int> requests;
  cloud.before_each_request([&](auto call, const auto&) { ++requests[std::string(call)]; });

  const std::vector<FileToCopy> both{{"large", large.size(), digest_text(Hash::xxh128, large)},
                                     {"deep/empty", 0, sha256("")}};
  copy_files(both, disk, root / "from", disk, address);
  copy_files(both, disk, address, disk, root / "to");
  EXPECT_TRUE(read_file(root / "to/large") == large);
  EXPECT_EQ(fs::file_size(root / "to/deep/empty"), 0);
  EXPECT_EQ(requests, (std::map<std::string, int>{{"begin_upload", 1},
                                                  {"write_part", 2},
                                                  {"finish_upload", 1},
                                                  {"write", 1},
                                                  {"read", 2}}));
}

TEST_F(FilesInABucket, OneWithAnotherChecksumIsNeverCompleted) {
  write_file(root / "file", "damaged");
  EXPECT_ERROR(copy_files({{"file", 7, sha256("healthy")}}, disk, root, disk, address),
               checksum_mismatch, "file");
  EXPECT_THAT(cloud.objects, IsEmpty());
}

TEST_F(FilesInABucket, AnUploadThatAFailedCompletionHasEndedMayBeBegunAgain) {
  RetryingBucket bucket(std::make_shared<MemoryBucket>(cloud));
  bucket.set_patience(60);
  const auto upload = bucket.begin_upload("key");
  cloud.before_each_request([completions = 0](auto call, const auto&) mutable {
    if (call != "finish_upload") return;
    if (++completions == 1) refuse_for_now();
    throw Error(ErrorCode::io, "no such upload");
  });
  EXPECT_ERROR(bucket.finish_upload(upload, {}), io, "busy");
}

TEST_F(FilesInABucket, ABusyServerCostsAListingOnlyThePageThatItRefuses) {
  cloud.page_size = 1;
  for (const auto* key : {"a", "b", "c"}) cloud.objects[key] = "";
  RetryingBucket bucket(std::make_shared<MemoryBucket>(cloud));
  bucket.set_patience(60);
  int requests = 0;
  cloud.before_each_request([&](auto, const auto&) {
    if (++requests == 3) refuse_for_now();
  });
  EXPECT_EQ(bucket.list("").size(), 3);
  EXPECT_EQ(requests, 4);
}

TEST_F(FilesInABucket, CancellingEndsThePatience) {
  RetryingBucket bucket(std::make_shared<MemoryBucket>(cloud));
  bucket.set_patience(3600);
  int requests = 0;
  cloud.before_each_request([&](auto, const auto&) {
    if (++requests == 2) bucket.set_cancelled(true);
    refuse_for_now();
  });
  EXPECT_ERROR(bucket.list(""), io, "busy");
  EXPECT_EQ(requests, 2);
}

}  // namespace
}  // namespace stepkeep::test
