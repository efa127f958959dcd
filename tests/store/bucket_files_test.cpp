// Copying between folders and buckets, and the requests beneath it.

#include "io/retrying_bucket.hpp"
#include "io/s3/copy_check.hpp"
#include "store/checkpoint/shared_file.hpp"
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

/// A file of two parts, which the bucket has in the folder "old".
class UnchangedInABucket : public FilesInABucket, public ::testing::WithParamInterface<Reuse> {
 protected:
  UnchangedInABucket() {
    cloud.reuse = GetParam();
    files = route_addresses(system_files(), cloud.environment().open_bucket, 3600);
    disk = Disk(*files);
    for (std::size_t at = 0; at < text.size(); at += 1 << 20)
      text[at] = static_cast<char>(at >> 20);
    cloud.objects["old/file"] = text;
  }

  void write_like_the_old() {
    auto file = create_like(disk, "s3://bucket/run/old/file", address / "file", text.size(),
                            [&] { ++differences; });
    file.write(text);
    file.finish();
  }
  std::size_t bytes_sent_for_a_good_copy() {
    write_like_the_old();
    EXPECT_TRUE(cloud.objects["copy/file"] == text);
    EXPECT_THAT(cloud.uploads, IsEmpty());
    return cloud.bytes_sent;
  }

  std::string text = std::string((8 << 20) + 3, 'a');
  int differences = 0;
};
INSTANTIATE_TEST_SUITE_P(, UnchangedInABucket,
                         ::testing::Values(Reuse::copy, Reuse::checked_parts));

TEST_P(UnchangedInABucket, IsNotSentAndIsReadOnlyWhereNoDigestVouchesForIt) {
  EXPECT_EQ(bytes_sent_for_a_good_copy(), 0);
  EXPECT_EQ(cloud.bytes_read, GetParam() == Reuse::copy ? text.size() : 0);
}

TEST_P(UnchangedInABucket, IsSentWhereTheOriginalDiffers) {
  cloud.objects["old/file"].back() = 'b';
  EXPECT_EQ(bytes_sent_for_a_good_copy(), GetParam() == Reuse::copy ? text.size() : 3);
  EXPECT_EQ(differences, GetParam() == Reuse::copy ? 1 : 0);
}

TEST_P(UnchangedInABucket, IsSentAtOnceIfTheServerKeepsFailingToCopy) {
  cloud.before_each_request([](auto call, const auto&) {
    if (call == "copy_part") refuse_for_now();
  });
  EXPECT_EQ(bytes_sent_for_a_good_copy(), text.size());
}

class CopiedAndReadBack : public UnchangedInABucket {};
INSTANTIATE_TEST_SUITE_P(, CopiedAndReadBack, ::testing::Values(Reuse::copy));

TEST_P(CopiedAndReadBack, ACopyThatTheServerGarblesIsReplacedAndTheOriginalNotBlamed) {
  cloud.before_each_request([&](auto call, const auto& key) {
    if (call == "finish_upload" && cloud.bytes_sent == 0) cloud.uploads[key][1][0] = 'b';
  });
  EXPECT_EQ(bytes_sent_for_a_good_copy(), text.size());
  EXPECT_EQ(differences, 0);
}

TEST_P(CopiedAndReadBack, ACopyThatTheServerKeepsFailingToReadIsReplacedAtOnce) {
  cloud.before_each_request([](auto call, const auto& key) {
    if (call == "read" && key == "copy/file") refuse_for_now();
  });
  EXPECT_EQ(bytes_sent_for_a_good_copy(), text.size());
}

TEST_P(CopiedAndReadBack, AGarbledDownloadNeverGoesIntoTheReplacement) {
  cloud.objects["old/file"].back() = 'b';
  cloud.before_each_request([&](auto call, const auto&) {
    if (call == "remove") cloud.objects["old/file"][5] = 'b';
  });
  EXPECT_ERROR(write_like_the_old(), io, "other bytes");
  EXPECT_FALSE(cloud.objects.contains("copy/file"));
}

TEST(CopiesInABucket, AreBelievedOnlyAtAmazonAndReadBackOnlyOnAPrivateNetwork) {
  using s3::CopyCheck;
  for (const auto* host : {"", "s3.eu-west-1.amazonaws.com"})
    EXPECT_EQ(s3::copy_check_at(host), CopyCheck::digest) << host;
  for (const auto* host : {"localhost", "10.1.2.3", "172.31.0.1", "192.168.0.9", "s3.storage.svc"})
    EXPECT_EQ(s3::copy_check_at(host), CopyCheck::reading) << host;
  for (const auto* host : {"s3.example.com", "172.32.0.1", "10.example.com", "[2001:db8::1]"})
    EXPECT_EQ(s3::copy_check_at(host), CopyCheck::none) << host;
  EXPECT_EQ(s3::copy_check_at("s3-store-1.us-east-1.elb.amazonaws.com"), CopyCheck::none);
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
